//! Builds templates from OCI images and Dockerfiles.
