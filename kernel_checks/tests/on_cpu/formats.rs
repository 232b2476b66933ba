//! Every kind of format through the packer and both casts.
