use std::collections::HashSet;

use hickory_proto::serialize::binary::{BinEncodable, BinEncoder, NameEncoding};
use proptest::prelude::*;
use sidecar_dns::internals::{Protocol, Style, Ttl};
use testbed::dns::{self, Message};

use super::checks::reply::{Client, check, relay};
use super::{generate, seeded};

const PLAIN: Style = Style {
    protocol: Protocol::Tcp,
    bufsize: None,
    allows_partial: false,
    ttl: Ttl::Keep,
    shuffle: None,
};

fn over_tcp(style: Style) -> Client {
    Client { edns_size: Some(1232), style, limit: 65535 }
}

fn relayed(packet: &[u8], clients: impl IntoIterator<Item = Client>) -> Vec<Message> {
    let replies = relay(packet, clients).expect("a valid reply is accepted");
    replies.iter().map(|reply| dns::decode(reply)).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn valid_replies_are_relayed_whole(reply in generate::reply(0..6)) {
        let packet = dns::encode(&reply);
        prop_assert!(check(&packet));
        let (came, went) = (dns::decode(&packet), relayed(&packet, [over_tcp(PLAIN)]).remove(0));
        prop_assert_eq!(&went.answers, &came.answers);
        prop_assert_eq!(&went.authorities, &came.authorities);
        prop_assert_eq!(&went.additionals, &came.additionals);

        let options = |message: Message| {
            message.edns.map_or(Vec::new(), |edns| edns.options().as_ref().to_vec())
        };
        let mut end_to_end = options(came);
        end_to_end.retain(|(code, _)| !(10..=12).contains(&u16::from(*code)));
        prop_assert_eq!(options(went), end_to_end);
    }

    #[test]
    fn long_replies_without_compression_get_it(reply in generate::reply(32..36)) {
        let mut packet = Vec::new();
        let mut encoder = BinEncoder::new(&mut packet);
        encoder.set_name_encoding(NameEncoding::Uncompressed);
        reply.emit(&mut encoder).unwrap();
        prop_assert!(check(&packet));
        let went = relay(&packet, [over_tcp(PLAIN)]).expect("a valid reply is accepted").remove(0);
        prop_assert!(dns::decode(&went).all_sections().eq(dns::decode(&packet).all_sections()));
        // Each address but the first can at least point to the owner before it. The root has no shorter form.
        let owner = reply.answers[10].name.iter().map(|label| label.len() + 1).sum::<usize>();
        prop_assert!(went.len() + 31 * owner.saturating_sub(1) <= packet.len() + 11);
    }

    #[test]
    fn ttls_are_capped_or_set(reply in generate::reply(1..4), ttl in 0..120u32) {
        let styles = [Ttl::AtMost(ttl), Ttl::Exactly(ttl)].map(|ttl| Style { ttl, ..PLAIN });
        let went = relayed(&dns::encode(&reply), styles.map(over_tcp));
        prop_assert!(went[0].all_sections().all(|record| record.ttl <= ttl));
        prop_assert!(went[1].all_sections().all(|record| record.ttl == ttl));
    }

    #[test]
    fn a_reply_cut_short_without_tc_is_refused(
        reply in generate::reply(0..4),
        cut: prop::sample::Index,
    ) {
        let packet = dns::encode(&reply);
        let mut short = packet[..cut.index(packet.len())].to_vec();
        if check(&short) {
            // Only whole additional records may be missing.
            prop_assert!((0..short[11]).any(|count| {
                short[11] = count;
                dns::Message::from_vec(&short).is_ok()
            }), "{short:02x?}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(4))]

    #[test]
    fn truncation_at_every_size_keeps_whole_records(reply in generate::reply(32..36)) {
        let packet = dns::encode(&reply);
        let style = Style { protocol: Protocol::Udp, ..PLAIN };
        let sizes = 512..=packet.len() as u16 + 11;
        let clients = sizes.map(|size| Client { edns_size: Some(size), style, limit: size.into() });
        let went = relayed(&packet, clients);
        let came = dns::decode(&packet);
        let is_server = |record: &dns::Record| record.record_type() == dns::RecordType::NS;
        let needs_authority = !came.authorities.iter().all(is_server);
        let total = came.answers.len() + if needs_authority { came.authorities.len() } else { 0 };
        prop_assert!(went[0].metadata.truncation && !went[went.len() - 1].metadata.truncation);
        for reply in went {
            prop_assert_eq!(reply.metadata.truncation, reply.all_sections().count() < total);
        }
    }

    #[test]
    fn shuffling_keeps_the_set_and_gives_every_order(
        reply in generate::reply(3..4),
        seeds in prop::collection::vec(any::<u64>(), 100),
    ) {
        let styles = seeds.into_iter().map(|seed| Style { shuffle: Some(seed), ..PLAIN });
        let mut orders = HashSet::new();
        for went in relayed(&dns::encode(&reply), styles.map(over_tcp)) {
            prop_assert_eq!(dns::answers(&went).len(), reply.answers.len());
            let addresses = went.answers.iter().filter_map(|record| record.data.ip_addr());
            orders.insert(addresses.filter(|ip| ip.is_ipv4()).collect::<Vec<_>>());
        }
        prop_assert_eq!(orders.len(), 6);
    }
}
