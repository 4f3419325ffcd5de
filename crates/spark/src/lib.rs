//! Internal to Forebay: the lane that Spark reads, and Spark as an engine.
