"""What every feature uses: the native library, arguments, logs and the search for tensors."""
