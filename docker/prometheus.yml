global:
  scrape_interval: 5s

scrape_configs:
  - job_name: teletensor
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: [worker0:7180, worker1:7180]
