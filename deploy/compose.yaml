# A provider and four stations on simulated data: `docker compose up` in this directory.
name: chargefed

x-container: &container
  image: chargefed
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-service: &service
  <<: *container
  init: true
  restart: unless-stopped
  depends_on:
    provision:
      condition: service_completed_successfully

x-station: &station
  <<: *service
  command:
    - cs-client
    - run
    - /srv/station
    - --data=/srv/station/simulated.csv
    - --timezone=Europe/Berlin
    - --invitation=/srv/station/station.invitation

services:
  # The only container that mounts the master key. It has no network, and runs to completion.
  provision:
    <<: *container
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    network_mode: none
    command:
      - python
      - /srv/provision.py
      - --host=provider
      - --timezone=Europe/Berlin
      - --provider=/srv/provider
      - --authority=/srv/authority
      - /srv/station-1
      - /srv/station-2
      - /srv/station-3
      - /srv/station-4
    volumes:
      - provider:/srv/provider
      - authority:/srv/authority
      - station-1:/srv/station-1
      - station-2:/srv/station-2
      - station-3:/srv/station-3
      - station-4:/srv/station-4

  provider:
    <<: *service
    command: [csp-server, run, /srv/provider]
    environment:
      CHARGEFED_DASHBOARD_LISTEN: 0.0.0.0 # Published below on the host's loopback only.
      CHARGEFED_SCHEDULE__MIN_STATIONS: "3"
    ports: ["127.0.0.1:8472:8472"]
    volumes:
      - provider:/srv/provider
      - backups:/srv/backups
    healthcheck:
      test: [CMD, csp-server, health, /srv/provider]
      interval: 30s
      timeout: 10s
      start_period: 30s

  station-1:
    <<: *station
    volumes: ["station-1:/srv/station"]
  station-2:
    <<: *station
    volumes: ["station-2:/srv/station"]
  station-3:
    <<: *station
    volumes: ["station-3:/srv/station"]
  station-4:
    <<: *station
    volumes: ["station-4:/srv/station"]

volumes:
  provider:
  authority:
  backups:
  station-1:
  station-2:
  station-3:
  station-4:
