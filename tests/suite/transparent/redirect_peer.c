// Stands in for eBPF host routing: a reply goes straight into a pod, unseen at the node's end of its veth.
// INTERFACE is that end's index, and POD the pod's IPv4 address.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>

static long (*const change_type)(struct __sk_buff *, __u32 type) = (void *)BPF_FUNC_skb_change_type;
static long (*const redirect_peer)(__u32 interface, __u64 flags) = (void *)BPF_FUNC_redirect_peer;

__attribute__((section("classifier"), used)) int deliver(struct __sk_buff *skb) {
    const struct iphdr *ip = (void *)(long)skb->data + ETH_HLEN;
    if ((void *)(ip + 1) > (void *)(long)skb->data_end || ip->version != 4 || ip->daddr != POD) {
        return TC_ACT_OK;
    }
    change_type(skb, PACKET_HOST);
    return (int)redirect_peer(INTERFACE, 0);
}
