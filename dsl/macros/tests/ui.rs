//! What the compiler shows for each kind of mistake. Refresh with `TRYBUILD=overwrite`.
//!
//! trybuild builds its package's dependencies a second time, so the cases live here, where those
//! are few, and include the facade's macro by its path.

#[test]
fn mistakes_point_at_their_tokens() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
