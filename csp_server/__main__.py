from csp_server.cli.main import main

main()
