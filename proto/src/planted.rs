//! Bugs that can be switched on, to show that the chaos suite catches them. Builds without the feature `planted-bugs`
//! have none.

/// Whether `TALLYGRID_PLANTED_BUG` names this bug.
#[cfg(feature = "planted-bugs")]
pub fn planted(bug: &str) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("TALLYGRID_PLANTED_BUG").ok());
    CHOSEN.as_deref() == Some(bug)
}

#[cfg(not(feature = "planted-bugs"))]
pub const fn planted(_bug: &str) -> bool {
    false
}
