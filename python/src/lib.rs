//! The publisher for the Python package.
