//! The cache's table against `quick_cache`, with one thread and with two reading the same entries.

use std::hash::{Hash, Hasher};
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use quick_cache::Equivalent;
use sidecar_dns::cache::Memo;
use sidecar_dns::wire::{Answer, Flags, Lookup, Query, Question, Rcode, StoredAnswer};

const CAPACITY: usize = 9984;
const ROUNDS: usize = 2000;
/// So few that a round is seldom interrupted.
const READS: usize = 4000;

/// Hashes as a [`Question`] does, so that neither table allocates for a key.
struct Key<'a>(&'a Lookup<'a>);

impl Hash for Key<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(Question::hash_of(self.0));
    }
}

impl Equivalent<Question> for Key<'_> {
    fn equivalent(&self, stored: &Question) -> bool {
        stored.is_asked_by(self.0)
    }
}

pub fn compare(queries: &[Query<'_>]) {
    let bare = |query| Lookup { flags: Flags::NONE, edns: None, ..Lookup::of(query) };
    let lookups: Vec<_> = queries.iter().map(bare).collect();
    let (ours, theirs) = (Memo::new(CAPACITY), quick_cache::sync::Cache::new(CAPACITY));
    let answer = Answer::empty(Rcode::NXDOMAIN);
    for lookup in &lookups {
        ours.insert(lookup, answer);
        theirs.insert(Question::of(lookup), Arc::new(StoredAnswer::new(answer)));
    }
    for names in [&lookups[..], &lookups[..8]] {
        for threads in [1, 2] {
            let ours = measure(threads, names, |it| ours.get(it).map(|it| it.answer.view().rcode));
            let theirs =
                measure(threads, names, |it| theirs.get(&Key(it)).map(|it| it.view().rcode));
            let title = format!("table, {} names, {threads} at once", names.len());
            println!("{title:<28} {ours:6.1} ns  (quick_cache: {theirs:.1})");
        }
    }
}

/// The median time of one read, in nanoseconds.
fn measure(
    threads: usize,
    lookups: &[Lookup<'_>],
    read: impl Fn(&Lookup<'_>) -> Option<Rcode> + Sync,
) -> f64 {
    let arrivals = AtomicUsize::new(0);
    let round = |thread: usize| {
        let turns = lookups.iter().cycle().skip(thread * lookups.len() / threads).take(READS);
        // Spinning, so that the threads do run at the same time.
        let all_here = (arrivals.fetch_add(1, Ordering::SeqCst) + 1).next_multiple_of(threads);
        while arrivals.load(Ordering::SeqCst) < all_here {
            std::hint::spin_loop();
        }
        let start = Instant::now();
        turns.for_each(|lookup| assert_eq!(read(black_box(lookup)), Some(Rcode::NXDOMAIN)));
        start.elapsed().as_secs_f64() * 1e9 / READS as f64
    };
    let mut times: Vec<_> = std::thread::scope(|scope| {
        let start = |thread| scope.spawn(move || [(); ROUNDS].map(|()| round(thread)));
        let running: Vec<_> = (0..threads).map(start).collect();
        running.into_iter().flat_map(|thread| thread.join().expect("no miss")).collect()
    });
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
