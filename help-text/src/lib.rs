//! Help templates that are checked when they are compiled and shown once.
