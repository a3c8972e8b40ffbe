"""Which plan to run at which size: sweeps, tables, the cache, bundles and lookups."""
