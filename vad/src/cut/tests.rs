//! Properties of the cutting, on seeded random recordings.
