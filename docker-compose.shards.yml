# Three fixed shards: docker compose -f docker-compose.shards.yml up
# docs/docker.md describes the variables.

# A project of its own, so that `down` on either file leaves the other's containers alone.
name: replayhub-shards

x-shard: &shard
  build:
    context: .
    target: server
  command: [replayhub, serve]
  # As process 1, Python would ignore a SIGTERM that came in its first moments.
  init: true
  environment:
    - REPLAYHUB_TOKEN=${REPLAYHUB_TOKEN:-}
    - REPLAYHUB_READ_TOKEN=${REPLAYHUB_READ_TOKEN:-}
    # Left to themselves, the three would each count on 80% of the machine.
    - REPLAYHUB_MAX_MEMORY=${REPLAYHUB_MAX_MEMORY:-2GiB}
    # Setting REPLAYHUB_PUBLISH renames this variable, so that the server then insists on a token.
    - REPLAYHUB_ALLOW_NO_TOKEN${REPLAYHUB_PUBLISH:+_WITHDRAWN}=true
  restart: unless-stopped
  # The last snapshot can be many GB, and Docker's default kills the server after 10 seconds.
  stop_grace_period: 10m

# Not replicas of one service: each shard needs a port and a volume that stay its own.
# Set REPLAYHUB_PUBLISH rather than editing the addresses, or nothing will ask for a token.
services:
  shard-0:
    <<: *shard
    ports: ["${REPLAYHUB_PUBLISH:-127.0.0.1}:8100:8000"]
    volumes: ["shard-0:/data"]

  shard-1:
    <<: *shard
    ports: ["${REPLAYHUB_PUBLISH:-127.0.0.1}:8101:8000"]
    volumes: ["shard-1:/data"]

  shard-2:
    <<: *shard
    ports: ["${REPLAYHUB_PUBLISH:-127.0.0.1}:8102:8000"]
    volumes: ["shard-2:/data"]

volumes:
  shard-0:
  shard-1:
  shard-2:
