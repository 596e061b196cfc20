"""Alembic's entry point. `Database.migrate` passes in a connection with an open transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
