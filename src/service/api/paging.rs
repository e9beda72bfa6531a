//! The `limit` of a list that comes in pages.

use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u32")]
pub(super) struct PageSize(pub u32);

impl Default for PageSize {
    fn default() -> Self {
        Self(100)
    }
}

impl TryFrom<u32> for PageSize {
    type Error = &'static str;

    fn try_from(size: u32) -> Result<Self, Self::Error> {
        (1..=1000).contains(&size).then_some(Self(size)).ok_or("write a number from 1 to 1000")
    }
}

impl PageSize {
    /// The last item of a page that is full, after which there may be more.
    pub fn last_of<T>(self, page: &[T]) -> Option<&T> {
        page.get(self.0 as usize - 1)
    }
}
