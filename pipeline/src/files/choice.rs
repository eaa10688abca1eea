//! A convention that the values of a file settle between them, such as whether the day or the month comes first.

/// Why a cell could not be read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// It means two things, and nothing has said which.
    Ambiguous,
    /// What is wrong with it, as the end of a sentence.
    Invalid(&'static str),
}

/// One of two conventions, numbered 0 and 1.
#[derive(Clone, Default)]
pub struct Choice {
    chosen: Option<usize>,
    /// For each convention, the values that made sense under it alone.
    votes: [u64; 2],
    doubted: bool,
    /// Once the survey is over, the first vote decides.
    surveyed: bool,
}

impl Choice {
    pub fn given(chosen: Option<usize>) -> Self {
        Self { chosen, ..Self::default() }
    }

    pub fn chosen(&self) -> Option<usize> {
        self.chosen
    }

    /// Reads a value under the chosen convention, or, while there is none, under both.
    pub fn read<T: PartialEq>(&mut self, mut under: impl FnMut(usize) -> Result<T, Fault>) -> Result<T, Fault> {
        if let Some(chosen) = self.chosen {
            return under(chosen);
        }
        let (convention, value) = match (under(0), under(1)) {
            (Ok(one), Ok(other)) if one == other => return Ok(one),
            (Ok(_), Ok(_)) => {
                self.doubted = true;
                return Err(Fault::Ambiguous);
            }
            (Ok(value), Err(_)) => (0, value),
            (Err(_), Ok(value)) => (1, value),
            (Err(fault), Err(_)) => return Err(fault),
        };
        self.votes[convention] += 1;
        self.chosen = self.surveyed.then_some(convention);
        Ok(value)
    }

    /// A few typing errors do not outvote a file, but two conventions in wide use leave it open.
    fn winner(&self) -> Option<usize> {
        const MAJORITY: u64 = 10;
        (0..2).find(|&convention| self.votes[convention] > MAJORITY * self.votes[1 - convention])
    }

    /// Whether an ambiguous value has been met that the others do not explain.
    pub fn is_open(&self) -> bool {
        self.chosen.is_none() && self.doubted && self.winner().is_none()
    }

    /// Ends the survey. The `default` holds if no value spoke for either convention.
    pub fn settle(&mut self, default: Option<usize>) {
        self.chosen = self.chosen.or(self.winner()).or(default.filter(|_| self.votes == [0, 0]));
        self.surveyed = self.votes == [0, 0];
    }
}
