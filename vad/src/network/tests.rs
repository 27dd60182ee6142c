//! Holds the kernels to the network written plainly.
