# One machine: Kafka, PostgreSQL and the daemon. See docs/operating.md.
name: sprompts

services:
  sprompts:
    build: .
    environment:
      SPROMPTS_BROKERS: kafka:19092
      # The server has no certificate, and is reachable only on this project's private network.
      SPROMPTS_DATABASE_URL: postgresql://sprompts@postgres/sprompts?sslmode=disable
      # Not part of the URL, so that it needs no percent-encoding.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a new password}
      # The container does not listen on loopback, so the status page and the metrics require a token.
      SPROMPTS_HTTP_TOKEN: ${SPROMPTS_HTTP_TOKEN:-}
    ports: ["127.0.0.1:9400:9400"]
    volumes: ["sprompts:/data"]
    depends_on:
      kafka: { condition: service_healthy }
      postgres: { condition: service_healthy }
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 45s
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.2.2
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_NUM_PARTITIONS: 6
      KAFKA_MESSAGE_MAX_BYTES: 16777216
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-broker-api-versions.sh", "--bootstrap-server", "kafka:19092"]
      interval: 30s
      timeout: 20s
      start_period: 2m
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sprompts
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a new password}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on its socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=sprompts"]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

volumes:
  sprompts:
  kafka:
  postgres:
