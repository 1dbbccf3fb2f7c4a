# PostgreSQL and workers for the example app, for development:
#
#     docker compose up --build --scale worker=3
#     export QUEUETY_DSN=postgresql://queuety:queuety@127.0.0.1:54320/queuety
#
# On a machine that you share, set POSTGRES_PASSWORD before the first start.
services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: queuety
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:-queuety}
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-54320}:5432"
    volumes:
      - postgres-data:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: the server that sets up a new volume answers on the socket, and then stops.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=queuety"]
      interval: 2s
      timeout: 3s
      retries: 30
    restart: unless-stopped

  worker:
    build:
      context: .
      dockerfile: examples/Dockerfile
    command: ["queuety", "work", "examples.quickstart:app"]
    environment:
      QUEUETY_DSN: postgresql://queuety@postgres/queuety
      PGPASSWORD: *password
      QUEUETY_DRAIN_TIMEOUT: 30s
    # Longer than the drain, or Docker would kill the jobs that are finishing.
    stop_grace_period: 40s
    depends_on:
      postgres:
        condition: service_healthy
    init: true
    restart: unless-stopped

volumes:
  postgres-data:
