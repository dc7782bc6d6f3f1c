/* delay MICROSECONDS PID PID
 *
 * A long cable, for kernels with no netem. It makes a TUN device, eth0, in the network namespace of
 * each process, prints a line, and then passes every packet to the other after that time. Like
 * veth, it passes segmented bursts on whole. */
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum {
  UDP_SEGMENTATION = 0x20 | 0x40, /* TUN_F_USO4 and TUN_F_USO6, which older headers lack. */
  DEVICE_QUEUE = 32767,           /* Packets, so that none is lost while this waits for a core. */
  LARGEST = 1 << 17,
  RING = 1 << 26, /* Bytes on their way in each direction. More wait in the device's queue. */
  BATCH = 64,
};

struct packet {
  int64_t due, size;
  char bytes[];
};

struct direction {
  int from, to;
  uint64_t head, tail;
  _Alignas(struct packet) char ring[RING + LARGEST + sizeof(struct packet)];
};

static int checked(int result, const char* what) {
  if (result < 0) err(1, "%s", what);
  return result;
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int open_device(const char* pid) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%s/ns/net", pid);
  checked(setns(checked(open(path, O_RDONLY), path), CLONE_NEWNET), "setns");
  const int fd = checked(open("/dev/net/tun", O_RDWR | O_NONBLOCK), "/dev/net/tun");
  struct ifreq request = {.ifr_name = "eth0", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  checked(ioctl(fd, TUNSETIFF, &request), "TUNSETIFF");
  const unsigned long offloads = TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6;
  if (ioctl(fd, TUNSETOFFLOAD, offloads | UDP_SEGMENTATION) < 0) {
    checked(ioctl(fd, TUNSETOFFLOAD, offloads), "TUNSETOFFLOAD");
  }
  request.ifr_qlen = DEVICE_QUEUE;
  checked(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFTXQLEN, &request), "SIOCSIFTXQLEN");
  return fd;
}

/* A packet that starts near the ring's end runs on into the spare room after it. */
static struct packet* at(struct direction* way, uint64_t position) {
  return (struct packet*)(way->ring + position % RING);
}

static uint64_t footprint(const struct packet* packet) {
  return sizeof *packet + (((uint64_t)packet->size + 7) & ~UINT64_C(7));
}

static int has_room(const struct direction* way) {
  return way->tail - way->head + LARGEST + sizeof(struct packet) <= RING;
}

static void take(struct direction* way, int64_t delay) {
  for (int count = 0; count < BATCH && has_room(way); ++count) {
    struct packet* packet = at(way, way->tail);
    packet->size = read(way->from, packet->bytes, LARGEST);
    if (packet->size <= 0) return;
    packet->due = now() + delay;
    way->tail += footprint(packet);
  }
}

/* Returns the nanoseconds until the next packet is due, or `longest` if that is less. */
static int64_t deliver(struct direction* way, int64_t longest) {
  for (int count = 0; way->head != way->tail; ++count) {
    const struct packet* packet = at(way, way->head);
    const int64_t left = packet->due - now();
    if (left > 0) return left < longest ? left : longest;
    if (count == BATCH) return 0;
    if (write(way->to, packet->bytes, (size_t)packet->size) < 0) warn("a packet was lost");
    way->head += footprint(packet);
  }
  return longest;
}

int main(int count, char** words) {
  static struct direction ways[2];
  if (count != 4) errx(2, "usage: delay MICROSECONDS PID PID");
  const int64_t delay = atoll(words[1]) * 1000;
  for (int i = 0; i < 2; ++i) ways[i].from = ways[1 - i].to = open_device(words[2 + i]);
  puts("ready");
  fflush(stdout);
  for (;;) {
    struct pollfd inputs[2];
    int64_t wait = 999999999;
    for (int i = 0; i < 2; ++i) {
      take(&ways[i], delay);
      wait = deliver(&ways[i], wait);
      inputs[i] = (struct pollfd){.fd = ways[i].from, .events = has_room(&ways[i]) ? POLLIN : 0};
    }
    ppoll(inputs, 2, &(struct timespec){.tv_nsec = wait}, NULL);
  }
}
