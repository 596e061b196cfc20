from cs_client.cli.main import main

main()
