"""The public functions: they turn paths into arrays, check them and call the packages below."""
