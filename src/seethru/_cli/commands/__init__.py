"""One module per command, with its options and its job.

`--help` imports these modules and must not load NumPy. They therefore use the public API through the lazy `seethru`
package, and import other numerical modules inside their job functions.
"""
