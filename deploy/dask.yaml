# Dask configuration for dhbow's scheduler and workers. Set DASK_CONFIG to this file's path.
distributed:
  nanny:
    pre-spawn-environ:
      # With Dask's thresholds, malloc returns each chunk's memory to the system, which makes reading much slower.
      # With larger ones, it keeps so much freed memory that workers spill.
      MALLOC_TRIM_THRESHOLD_: 67108864
      MALLOC_MMAP_THRESHOLD_: 16842752
      OMP_NUM_THREADS: 1
      OPENBLAS_NUM_THREADS: 1
      MKL_NUM_THREADS: 1
  # The preload keeps one broken TLS connection from closing a process's other connections.
  worker:
    preload: [dhbow.parallel.tls]
  scheduler:
    preload: [dhbow.parallel.tls]
    # A worker that sends no heartbeat for this long is removed, and its tasks are rescheduled.
    worker-ttl: 60s
