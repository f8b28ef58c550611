# docs/docker.md describes the variables.

x-demo: &demo
  profiles: [demo]
  build:
    context: .
    target: demo
  init: true
  environment:
    - REPLAYHUB_URL=http://server:8000
    - REPLAYHUB_TOKEN=${REPLAYHUB_TOKEN:-}
  depends_on:
    server:
      condition: service_healthy

services:
  server:
    build:
      context: .
      target: server
    command: [replayhub, serve]
    # As process 1, Python would ignore a SIGTERM that came in its first moments.
    init: true
    environment:
      - REPLAYHUB_TOKEN=${REPLAYHUB_TOKEN:-}
      - REPLAYHUB_READ_TOKEN=${REPLAYHUB_READ_TOKEN:-}
      - REPLAYHUB_MAX_MEMORY=${REPLAYHUB_MAX_MEMORY:-}
      # Setting REPLAYHUB_PUBLISH renames this variable, so that the server then insists on a token.
      - REPLAYHUB_ALLOW_NO_TOKEN${REPLAYHUB_PUBLISH:+_WITHDRAWN}=true
    ports:
      # Set REPLAYHUB_PUBLISH rather than editing this address, or nothing will ask for a token.
      - "${REPLAYHUB_PUBLISH:-127.0.0.1}:${REPLAYHUB_PORT:-8000}:8000"
    volumes:
      - data:/data
    restart: unless-stopped
    # The last snapshot can be many GB, and Docker's default kills the server after 10 seconds.
    stop_grace_period: 10m

  learner:
    <<: *demo
    command: [python, examples/apex_dqn.py, --role, learner]

  actor:
    <<: *demo
    command: [python, examples/apex_dqn.py, --role, actor]
    deploy:
      replicas: 2

volumes:
  data:
