"""llama.cpp itself. Call it only in a child process: it aborts on many inputs."""
