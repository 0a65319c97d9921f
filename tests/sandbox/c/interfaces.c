// SPDX-License-Identifier: MIT OR Apache-2.0
/* Network interfaces, by netlink and by ioctl. */
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netdb.h>

#include "net.h"

CASE(all_addresses_are_listed)
{
	struct ifaddrs *first;

	OK(getifaddrs(&first));
	for (struct ifaddrs *it = first; it; it = it->ifa_next)
		printf("%s %d\n", it->ifa_name, it->ifa_addr ? it->ifa_addr->sa_family : -1);
}

CASE(loopback_answers_ioctls)
{
	struct ifreq request = { .ifr_name = "lo" }, all[64];
	struct ifconf config = { sizeof(all), { (char *)all } };
	int fd = OK(socket(AF_INET, SOCK_DGRAM, 0));

	OK(ioctl(fd, SIOCGIFFLAGS, &request));
	CHECK(request.ifr_flags & IFF_LOOPBACK);
	OK(ioctl(fd, SIOCGIFADDR, &request));
	EQ(((struct sockaddr_in *)&request.ifr_addr)->sin_addr.s_addr, htonl(INADDR_LOOPBACK));
	OK(ioctl(fd, SIOCGIFCONF, &config));
	CHECK(config.ifc_len >= (int)sizeof(*all) && !strcmp(all->ifr_name, "lo"));
	CHECK(!strcmp(if_indextoname(if_nametoindex("lo"), buf), "lo"));
	CHECK(!if_indextoname(1 << 30, buf));
}

CASE(a_netlink_socket_has_an_address_and_can_be_polled)
{
	struct {
		struct nlmsghdr header;
		struct ifinfomsg link;
	} query = { { sizeof(query), RTM_GETLINK, NLM_F_REQUEST, 7 }, { .ifi_index = 1 } };
	int fd = OK(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE));
	struct nlmsghdr *answer = (struct nlmsghdr *)buf;
	struct sockaddr_nl own, sender;
	socklen_t len = sizeof(own);

	EQ(option(fd, SOL_SOCKET, SO_DOMAIN), AF_NETLINK);
	FAILS(read(fd, buf, sizeof(buf)), EAGAIN);
	EQ(write(fd, &query, sizeof(query)), sizeof(query));
	await(fd, POLLIN);
	OK(getsockname(fd, (struct sockaddr *)&own, &len));
	OK(recvfrom(fd, buf, sizeof(buf), 0, (struct sockaddr *)&sender, &len));
	CHECK(sender.nl_family == AF_NETLINK && !sender.nl_pid && own.nl_pid);
	CHECK(answer->nlmsg_type == RTM_NEWLINK && answer->nlmsg_seq == 7);
	EQ(answer->nlmsg_pid, own.nl_pid);

	query.link.ifi_index = 1 << 30;
	OK(send(fd, &query, sizeof(query), 0));
	OK(recv(fd, buf, sizeof(buf), 0));
	CHECK(answer->nlmsg_type == NLMSG_ERROR && *(int *)NLMSG_DATA(answer) == -ENODEV);
}

/* For a run without --net. */
ROLE(only_loopback_is_seen)
{
	struct addrinfo hints = { AI_ADDRCONFIG | AI_NUMERICHOST, AF_INET }, *found;
	struct ifaddrs *first;

	OK(getifaddrs(&first));
	CHECK(first);
	for (struct ifaddrs *it = first; it; it = it->ifa_next)
		CHECK(it->ifa_flags & IFF_LOOPBACK);
	CHECK(!if_indextoname(2, buf));
	EQ(getaddrinfo("127.0.0.1", NULL, &hints, &found), 0);
}
