//! The changes that rules make to a reply.

use std::sync::Arc;

use super::names::Replacement;
use crate::chain::{Driver, Reply, Step};
use crate::wire::{Flags, Lookup, Name, NameRef, OptionCode, Rcode, RecordType, Sections, Ttl};

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Edit {
    Owners(Arc<Replacement>),
    /// Rewrites the name in the RDATA of the types in [`HAVE_VALUES`].
    Values(Arc<Replacement>),
    /// Gives an alias another target, which is then looked up.
    Alias(Arc<Replacement>),
    Ttl(Ttl),
    Rcode {
        from: Rcode,
        to: Rcode,
    },
    /// Restores an EDNS option to what the client sent, or removes it if the client sent none.
    Option {
        code: OptionCode,
        sent: Option<Vec<u8>>,
    },
}

const HAVE_VALUES: [RecordType; 8] = {
    use RecordType as Type;
    [Type::CNAME, Type::DNAME, Type::MX, Type::NAPTR, Type::NS, Type::PTR, Type::SOA, Type::SRV]
};

/// Retargets the first CNAME that an [`Edit::Alias`] matches, by the first such edit, and follows the new target.
pub(super) fn redirect(
    mut reply: Reply,
    edits: &[Edit],
    lookup: &Lookup<'_>,
    driver: &Driver<'_>,
) -> Step {
    if !reply.answer().has_type(RecordType::CNAME) {
        return Step::Reply(reply);
    }
    let mut answer = reply.sections(lookup.name).answer;
    answer.retain(|record| record.record_type == RecordType::CNAME);
    let rules =
        edits.iter().filter_map(|it| if let Edit::Alias(rule) = it { Some(rule) } else { None });
    let fitting = answer.iter().enumerate().find_map(|(index, alias)| {
        let old = alias.target()?;
        Some((
            index,
            rules.clone().map(|rule| rule.rename(&old)).find(|new| new.as_ref() != Some(&old))?,
        ))
    });
    let Some((index, target)) = fitting else { return Step::Reply(reply) };
    let Some(target) = target else {
        return driver.fail(lookup, &"invalid target of an alias after rewrite");
    };
    answer.truncate(index + 1);
    answer[index].set_target(target.view());
    (reply.rcode, reply.flags) = (Rcode::NOERROR, reply.flags.without(Flags::AD | Flags::TC));
    let sections = Sections { answer, ..Sections::default() };
    match lookup.record_type {
        RecordType::CNAME => Step::Reply(reply.with_sections(lookup.name, sections)),
        _ => driver.follow_alias(lookup, reply, sections),
    }
}

/// Turns the reply for the `rewritten` name into one for the `original`. `asked` is the client's type, if that
/// was changed. Edits run last to first.
pub(super) fn restore(
    mut reply: Reply,
    rewritten: NameRef<'_>,
    original: NameRef<'_>,
    asked: Option<RecordType>,
    edits: &[Edit],
) -> Reply {
    let changes_names = edits.iter().any(|edit| matches!(edit, Edit::Owners(_) | Edit::Values(_)));
    if rewritten != original || changes_names || asked.is_some() {
        let mut sections = reply.sections(rewritten);
        if edits.iter().rev().try_for_each(|edit| edit.rename(&mut sections)).is_none() {
            return Reply::empty(Rcode::SERVFAIL, reply.plugin);
        }
        asked.inspect(|asked| sections.keep_answers_to(*asked));
        if rewritten != original {
            move_denial(&mut sections, original);
        }
        // Nobody has validated these records for this question.
        reply.flags = reply.flags.without(Flags::AD);
        reply = reply.with_sections(original, sections);
    }
    for edit in edits.iter().rev() {
        match edit {
            Edit::Ttl(ttl) => reply.ttl = reply.ttl.followed_by(*ttl),
            Edit::Rcode { from, to } if reply.rcode == *from => reply.rcode = *to,
            Edit::Option { code, sent: None } => reply.remove_option(*code),
            Edit::Option { code, sent: Some(data) } if reply.option(*code).is_some() => {
                reply.set_option(*code, data)
            }
            _ => {}
        }
    }
    reply
}

/// Renames the SOA record of a negative answer, which a resolver rejects unless the SOA's zone holds the name (RFC 2308
/// section 2).
fn move_denial(sections: &mut Sections, question: NameRef<'_>) {
    let denied = sections.last_name(question);
    let soa = sections.authority.iter().find(|record| record.record_type == RecordType::SOA);
    let is_foreign = |zone: NameRef<'_>| {
        !denied.view().is_within(zone) || zone.is_root() && denied == question.to_name()
    };
    if let Some(mut soa) = soa.filter(|soa| is_foreign(soa.owner.view())).cloned() {
        soa.owner = denied;
        (sections.authority, sections.additional) = (vec![soa], Vec::new());
    }
}

impl Edit {
    /// Applies this edit to the records' names. Returns `None` if that makes an invalid name.
    fn rename(&self, sections: &mut Sections) -> Option<()> {
        // Consecutive records mostly share an owner, which is then renamed only once.
        let mut last: Option<(Name, Name)> = None;
        for record in sections.all_mut() {
            match self {
                Self::Owners(rule) => match &last {
                    Some((old, new)) if *old == record.owner => record.owner = new.clone(),
                    _ => {
                        let new = rule.rename(&record.owner)?;
                        last = Some((std::mem::replace(&mut record.owner, new.clone()), new));
                    }
                },
                Self::Values(rule) if HAVE_VALUES.contains(&record.record_type) => {
                    let old = record.target()?;
                    let new = rule.rename(&old)?;
                    // An unchanged name keeps its letter case.
                    if new != old {
                        record.set_target(new.view());
                    }
                }
                _ => {}
            }
        }
        Some(())
    }
}
