"""File names in a provider's directory and in its authority directory."""

SETTINGS_FILE = "settings.toml"
SECRETS_FILE = "secrets.json"
DATABASE_FILE = "federation.db"
TOKEN_FILE = "dashboard.token"

MASTER_KEY_FILE = "master-key.json"  # in the authority directory
