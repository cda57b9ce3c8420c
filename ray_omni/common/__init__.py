"""What every layer uses: errors, checks of values, blocks of the config, and the cache folder."""
