"""What every package uses: errors, atomic files, devices, option checks and the registry."""
