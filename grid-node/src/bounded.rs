/// For `take_while`: accepts items up to and including the one that brings their weight to `limit`.
pub fn up_to<T>(limit: usize, weight: impl Fn(&T) -> usize) -> impl FnMut(&&T) -> bool {
    let mut total = 0;
    move |item| {
        let has_room = total < limit;
        total += weight(item);
        has_room
    }
}
