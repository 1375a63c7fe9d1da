"""`teletensor doctor`: checks a real worker against NumPy."""
