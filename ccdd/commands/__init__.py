"""The command line. Configs are composed and checked here, and only plain values travel further."""
