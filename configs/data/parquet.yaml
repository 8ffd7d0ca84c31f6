name: parquet
