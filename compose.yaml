# MODELS=/path/to/models docker compose up
services:
  foxfire:
    build: .
    image: foxfire
    ports:
      - 127.0.0.1:8000:8000 # REST, health and metrics
      - 127.0.0.1:8001:8001 # gRPC
    volumes:
      - ${MODELS:-./server/foxfire_server/demo}:/models:ro
      - cache:/cache
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 35s # Longer than --grace-seconds.
    restart: unless-stopped

volumes:
  cache:
