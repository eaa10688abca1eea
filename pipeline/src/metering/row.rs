//! What the stream carries and the baskets store.

/// One reading of a series, or one act on it. A series' rows say everything about it, and are only ever added to.
///
/// Rows of one series and instant must stay in their order of arrival, which decides between corrections.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Row {
    /// Unix seconds. For an interval, its end.
    pub time: i64,
    /// Millionths.
    pub value: i64,
    /// The offset of the record that brought it, in the series' partition.
    pub offset: u64,
    /// The load or act that brought it, or 0.
    pub load: u32,
    /// The length of an interval, or 0.
    pub seconds: u32,
    pub kind: RowKind,
}

/// The numbers are stored, so they never change.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum RowKind {
    #[default]
    Register = 0,
    Interval = 1,
    /// The step that ends here is real.
    Accept = 2,
    /// The verdict on this reading stands.
    Dismiss = 3,
    /// No earlier version of this instant counts.
    Void = 4,
    /// This value counts, even if it is an earlier version.
    Correct = 5,
    /// The last value of a register that was replaced.
    SwapOld = 6,
    /// The first value of its successor.
    SwapNew = 7,
    /// No earlier row of the load `value` counts.
    VoidLoad = 8,
}

impl RowKind {
    const ALL: [Self; 9] = {
        use RowKind::*;
        [Register, Interval, Accept, Dismiss, Void, Correct, SwapOld, SwapNew, VoidLoad]
    };

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Register => "register",
            Self::Interval => "interval",
            Self::Accept => "accept",
            Self::Dismiss => "dismiss",
            Self::Void => "void",
            Self::Correct => "correct",
            Self::SwapOld => "swap-old",
            Self::SwapNew => "swap-new",
            Self::VoidLoad => "void-load",
        }
    }
}
