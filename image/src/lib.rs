//! Turns a template's layers into the root image that a guest mounts.
