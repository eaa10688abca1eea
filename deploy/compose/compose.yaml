# Three grid nodes, each stage of the metering pipeline in its own container, and two PostgreSQL basket servers.
# docs/deploy.md describes it.

x-server: &server
  image: ${TALLYGRID_IMAGE:-tallygrid}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    TALLYGRID_SECURITY: /etc/tallygrid/security
  depends_on:
    setup: {condition: service_completed_successfully}
  # Only for display. A node without a quorum is not ready, and restarting it would not help.
  healthcheck:
    test: [CMD, tallygrid, status, --addr=localhost:7400]
    interval: 10s
    timeout: 10s

x-config: &config ./config.toml:/etc/tallygrid/config.toml:ro
x-arguments:
  - &members --members=node-1:7400,node-2:7400,node-3:7400
  - &grid --addr=node-1:7400,node-2:7400,node-3:7400
  - &listen --listen=0.0.0.0:7400
  - &configured --config=/etc/tallygrid/config.toml

x-logins: &logins ./pg_hba.conf:/etc/pg_hba.conf:ro
x-database: &database
  image: ${POSTGRES_IMAGE:-postgres:17}
  restart: unless-stopped
  command:
    - postgres
    - --hba_file=/etc/pg_hba.conf
    - --ssl=on
    - --ssl_cert_file=/etc/baskets/node.pem
    - --ssl_key_file=/etc/baskets/node.key
  environment:
    POSTGRES_USER: baskets
    POSTGRES_PASSWORD_FILE: /etc/baskets/password
  networks: [databases]
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  # Makes ./secrets on the first start. It is root only to hand each file to its reader.
  setup:
    image: ${TALLYGRID_IMAGE:-tallygrid}
    user: root
    network_mode: none
    entrypoint: [/compose/setup]
    command: [node-1, node-2, node-3, ingest, enrichment, analysis, router, writer-1, writer-2]
    volumes: [".:/compose"]

  node-1:
    <<: *server
    command: [node, --number=1, *members, *listen, *configured, --data=/var/lib/tallygrid]
    volumes: [*config, "./secrets/nodes/node-1:/etc/tallygrid/security:ro", "node-1:/var/lib/tallygrid"]
    ports: ["127.0.0.1:${NODE_1_PORT-7401}:7400"]
  node-2:
    <<: *server
    command: [node, --number=2, *members, *listen, *configured, --data=/var/lib/tallygrid]
    volumes: [*config, "./secrets/nodes/node-2:/etc/tallygrid/security:ro", "node-2:/var/lib/tallygrid"]
    ports: ["127.0.0.1:${NODE_2_PORT-7402}:7400"]
  node-3:
    <<: *server
    command: [node, --number=3, *members, *listen, *configured, --data=/var/lib/tallygrid]
    volumes: [*config, "./secrets/nodes/node-3:/etc/tallygrid/security:ro", "node-3:/var/lib/tallygrid"]
    ports: ["127.0.0.1:${NODE_3_PORT-7403}:7400"]

  ingest:
    <<: *server
    command: [service, ingest, --advertise=ingest:7400, *grid, *listen, *configured]
    volumes: [*config, "./secrets/nodes/ingest:/etc/tallygrid/security:ro"]
    ports: ["127.0.0.1:${INGEST_PORT-7400}:7400"]
  enrichment:
    <<: *server
    command: [service, enrichment, --advertise=enrichment:7400, *grid, *listen, *configured]
    volumes: [*config, "./secrets/nodes/enrichment:/etc/tallygrid/security:ro"]
  analysis:
    <<: *server
    command: [service, analysis, --advertise=analysis:7400, *grid, *listen, *configured]
    volumes: [*config, "./secrets/nodes/analysis:/etc/tallygrid/security:ro"]
  router:
    <<: *server
    command: [service, router, --advertise=router:7400, *grid, *listen, *configured]
    volumes: [*config, "./secrets/nodes/router:/etc/tallygrid/security:ro"]
  writer-1:
    <<: *server
    command: [service, writer, --advertise=writer-1:7400, --server-name=writer-1, *grid, *listen, *configured]
    environment:
      TALLYGRID_SECURITY: /etc/tallygrid/security
      TALLYGRID_STORE: postgres://baskets@postgres-1/baskets?password_file=/etc/tallygrid/security/database-password&sslmode=verify-full&sslrootcert=/etc/tallygrid/security/database-ca.pem
    volumes: [*config, "./secrets/nodes/writer-1:/etc/tallygrid/security:ro"]
    networks: [default, databases]
  writer-2:
    <<: *server
    command: [service, writer, --advertise=writer-2:7400, --server-name=writer-2, *grid, *listen, *configured]
    environment:
      TALLYGRID_SECURITY: /etc/tallygrid/security
      TALLYGRID_STORE: postgres://baskets@postgres-2/baskets?password_file=/etc/tallygrid/security/database-password&sslmode=verify-full&sslrootcert=/etc/tallygrid/security/database-ca.pem
    volumes: [*config, "./secrets/nodes/writer-2:/etc/tallygrid/security:ro"]
    networks: [default, databases]

  postgres-1:
    <<: *database
    volumes: [*logins, "./secrets/databases/nodes/postgres-1:/etc/baskets:ro", "postgres-1:/var/lib/postgresql/data"]
  postgres-2:
    <<: *database
    volumes: [*logins, "./secrets/databases/nodes/postgres-2:/etc/baskets:ro", "postgres-2:/var/lib/postgresql/data"]

  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v2.53.5}
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    depends_on:
      setup: {condition: service_completed_successfully}
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./secrets/prometheus:/etc/prometheus/tallygrid:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT-9090}:9090"]

networks:
  databases: {internal: true}

volumes: {node-1: {}, node-2: {}, node-3: {}, postgres-1: {}, postgres-2: {}, prometheus: {}}
