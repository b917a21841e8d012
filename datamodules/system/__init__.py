"""What the machine offers: files and URLs, shared memory, limits, hashes, random generators and the compiler."""
