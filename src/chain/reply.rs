//! A reply on its way out through the directives.

use std::cell::Cell;
use std::sync::Arc;

use super::Plugin;
use crate::upstream::Upstream;
use crate::wire::{Answer, Counts, Flags, NameRef, OptionCode, Rcode, Sections, Ttl};

/// Extended errors (RFC 8914 sections 4.4 and 4.20).
const STALE_ANSWER: [u8; 2] = [0, 3];
const STALE_NXDOMAIN: [u8; 2] = [0, 19];

thread_local! {
    /// The buffer of this thread's last reply, so that the next one need not allocate.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A reply that owns its bytes, so that it pins no table or cache entry while it is edited or waits.
pub struct Reply {
    pub rcode: Rcode,
    pub flags: Flags,
    /// Applied to every record as the reply is written.
    pub ttl: Ttl,
    /// Whether the writer puts addresses in a random order.
    pub is_shuffled: bool,
    /// Whether it came from an upstream. If so its RA flag is kept, and otherwise the server sets its own.
    pub is_relayed: bool,
    /// Whether it is a cache entry that has expired.
    pub is_stale: bool,
    pub plugin: Plugin,
    /// The upstream that was asked for this reply, if one was.
    pub upstream: Option<Arc<Upstream>>,
    counts: Counts,
    /// The records, and then the EDNS options.
    bytes: Vec<u8>,
    options_start: usize,
}

impl Reply {
    #[inline(always)]
    pub fn new(answer: Answer<'_>, plugin: Plugin) -> Self {
        let mut bytes = SPARE.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(answer.records);
        if !answer.options.is_empty() {
            bytes.extend_from_slice(answer.options);
        }
        Self {
            rcode: answer.rcode,
            flags: answer.flags,
            ttl: Ttl::Keep,
            is_shuffled: false,
            is_relayed: false,
            is_stale: false,
            plugin,
            upstream: None,
            counts: answer.counts,
            bytes,
            options_start: answer.records.len(),
        }
    }

    pub fn empty(rcode: Rcode, plugin: Plugin) -> Self {
        Self::new(Answer::empty(rcode), plugin)
    }

    /// An answer that an upstream gave, now or earlier.
    #[inline(always)]
    pub fn relayed(answer: Answer<'_>, ttl: Ttl, plugin: Plugin) -> Self {
        let mut reply = Self::new(answer, plugin);
        (reply.ttl, reply.is_relayed) = (ttl, true);
        reply
    }

    #[inline]
    pub fn answer(&self) -> Answer<'_> {
        let (records, options) = self.bytes.split_at(self.options_start);
        Answer { rcode: self.rcode, flags: self.flags, counts: self.counts, records, options }
    }

    pub fn mark_stale(&mut self) {
        let error = if self.rcode == Rcode::NXDOMAIN { STALE_NXDOMAIN } else { STALE_ANSWER };
        self.set_option(OptionCode::EXTENDED_ERROR, &error);
        self.is_stale = true;
    }

    /// The data of the first option with this code.
    pub fn option(&self, code: OptionCode) -> Option<&[u8]> {
        OptionCode::split(self.answer().options).find(|it| code.starts(it)).map(|it| &it[4..])
    }

    /// Replaces any option with this code.
    pub fn set_option(&mut self, code: OptionCode, data: &[u8]) {
        self.remove_option(code);
        code.append(data, &mut self.bytes);
    }

    pub fn remove_option(&mut self, code: OptionCode) {
        if self.bytes.len() > self.options_start {
            let options = self.bytes.split_off(self.options_start);
            let others = OptionCode::split(&options).filter(|option| !code.starts(option));
            self.bytes.extend(others.flatten());
        }
    }

    /// The records with their final TTLs. `name` is that of the lookup which this replies to.
    pub fn sections(&self, name: NameRef<'_>) -> Sections {
        let sections = Sections::decode(name, self.answer());
        let mut sections = sections.expect("records are checked before they are served");
        sections.all_mut().for_each(|record| record.ttl = self.ttl.apply(record.ttl));
        sections
    }

    /// Replaces the records, for a lookup of `name`. The reply becomes SERVFAIL if they fit in no DNS message.
    pub fn with_sections(mut self, name: NameRef<'_>, mut sections: Sections) -> Self {
        sections.tidy();
        let Some((counts, records)) = sections.encode(name) else {
            return Self::empty(Rcode::SERVFAIL, self.plugin);
        };
        let old = std::mem::replace(&mut self.options_start, records.len());
        self.bytes.splice(..old, records);
        (self.counts, self.ttl) = (counts, Ttl::Keep);
        self
    }
}

impl Drop for Reply {
    #[inline]
    fn drop(&mut self) {
        // This fails only while the thread ends.
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.bytes)));
    }
}
