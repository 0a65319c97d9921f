// SPDX-License-Identifier: MIT OR Apache-2.0
/* System V shared memory, semaphores and queues, and POSIX queues. */
#include <mqueue.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

#include "case.h"

struct message {
	long type;
	char text[8192];
};

/* On Linux itself, the keys and names are the machine's. */
static key_t own_key(void)
{
	return 0x4c000000 + getpid();
}

static long attachments(int id)
{
	struct shmid_ds status;

	OK(shmctl(id, IPC_STAT, &status));
	return status.shm_nattch;
}

static int change(int id, int number, int by, int flags)
{
	return syscall(SYS_semop, id, &(struct sembuf){ number, by, flags }, 1);
}

static void await_waiter(int id, int number, int command)
{
	while (OK(semctl(id, number, command)) == 0)
		nap(1);
}

static int send_text(int id, long type, const char *text)
{
	struct message message = { type };

	strcpy(message.text, text);
	return msgsnd(id, &message, strlen(text), IPC_NOWAIT);
}

static long type_received(int id, long wanted, int flags)
{
	struct message message;

	return msgrcv(id, &message, sizeof(message.text), wanted, flags) < 0 ? -1 : message.type;
}

/* A queue for two messages of eight bytes, which has no name any more. */
static mqd_t new_queue(int flags)
{
	struct mq_attr limits = { .mq_maxmsg = 2, .mq_msgsize = 8 };
	mqd_t queue;

	sprintf(buf, "/limen-%d", getpid());
	queue = OK(mq_open(buf, flags | O_CREAT | O_EXCL, 0600, &limits));
	OK(mq_unlink(buf));
	return queue;
}

CASE(segments_keep_their_bytes_and_keys)
{
	int id = OK(shmget(own_key(), 5000, IPC_CREAT | IPC_EXCL | 0600));
	char *bytes = (char *)OK(shmat(id, NULL, 0));
	struct shmid_ds status;

	EQ(shmget(own_key(), 0, 0), id);
	FAILS(shmget(own_key(), 5001, 0), EINVAL);
	FAILS(shmget(own_key(), 1, IPC_CREAT | IPC_EXCL), EEXIST);
	strcpy(bytes + 4500, "kept");
	FAILS(shmdt(bytes + PAGE), EINVAL);
	OK(shmdt(bytes));
	FAILS(shmdt(bytes), EINVAL);
	EQ(attachments(id), 0);
	EQ(shmat(id, bytes + 1, SHM_RDONLY | SHM_RND), bytes);
	CHECK(!strcmp(bytes + 4500, "kept") && !bytes[0]);
	FAILS(read(OK(open("/dev/zero", O_RDONLY)), bytes, 1), EFAULT);

	OK(shmctl(id, IPC_RMID, NULL));
	FAILS(shmget(own_key(), 0, 0), ENOENT);
	OK(shmctl(id, IPC_STAT, &status));
	CHECK(status.shm_segsz == 5000 && status.shm_nattch == 1 && status.shm_cpid == getpid());
	EQ(status.shm_perm.mode, SHM_DEST | 0600);
	OK(munmap(bytes, 2 * PAGE));
	FAILS(shmctl(id, IPC_STAT, &status), EINVAL);
	FAILS(shmget(IPC_PRIVATE, 0, 0600), EINVAL);
}

CASE(a_segment_can_be_locked)
{
	int id = OK(shmget(IPC_PRIVATE, PAGE, 0600));
	struct shmid_ds status;

	OK(shmctl(id, SHM_LOCK, NULL));
	OK(shmctl(id, IPC_STAT, &status));
	EQ(status.shm_perm.mode, SHM_LOCKED | 0600);
	OK(shmctl(id, SHM_UNLOCK, NULL));
	OK(shmctl(id, IPC_STAT, &status));
	EQ(status.shm_perm.mode, 0600);
	OK(shmctl(id, IPC_RMID, NULL));
}

/* PostgreSQL relies on this to know that no old server process is left. */
CASE(attachments_follow_forks_and_kills)
{
	int id = OK(shmget(IPC_PRIVATE, PAGE, 0600));
	atomic_int *word = (atomic_int *)OK(shmat(id, NULL, 0));
	pid_t pid;

	OK(shmctl(id, IPC_RMID, NULL));
	pid = CHILD(*word = 1; pause());
	EQ(attachments(id), 2);
	while (!*word)
		nap(1);
	OK(shmdt(word));
	EQ(attachments(id), 1);
	OK(kill(pid, SIGKILL));
	reap(pid);
	FAILS(shmat(id, NULL, 0), EINVAL);
}

CASE(semaphore_operations_are_all_or_nothing)
{
	struct sembuf both[] = { { 0, -1, 0 }, { 1, -3, IPC_NOWAIT } };
	int id = OK(semget(own_key(), 2, IPC_CREAT | IPC_EXCL | 0600));
	unsigned short values[] = { 1, 2 };
	struct semid_ds status;

	OK(semctl(id, 0, SETALL, values));
	FAILS(semop(id, both, 2), EAGAIN);
	EQ(semctl(id, 0, GETVAL), 1);
	OK(change(id, 1, 1, 0));
	OK(semop(id, both, 2));
	OK(semctl(id, 0, GETALL, values));
	CHECK(!values[0] && !values[1]);
	EQ(semctl(id, 1, GETPID), getpid());
	FAILS(semtimedop(id, both, 1, &(struct timespec){ 0, MS }), EAGAIN);
	FAILS(change(id, 2, 1, 0), EFBIG);
	OK(semctl(id, 0, SETVAL, 32767));
	FAILS(change(id, 0, 1, 0), ERANGE);
	FAILS(semget(own_key(), 3, 0), EINVAL);
	OK(semctl(id, 0, IPC_STAT, &status));
	CHECK(status.sem_nsems == 2 && status.sem_otime && status.sem_perm.uid == geteuid());

	handle(SIGALRM, count_signal, SA_RESTART);
	tick(5000);
	FAILS(change(id, 1, -1, 0), EINTR);
	tick(0);
	EQ(semctl(id, 1, GETNCNT), 0);
	OK(semctl(id, 0, IPC_RMID));
	FAILS(semctl(id, 0, GETVAL), EINVAL);
}

static void *take_twice(void *id)
{
	OK(change((long)id, 0, -2, 0));
	FAILS(change((long)id, 1, -1, 0), EIDRM);
	return NULL;
}

CASE(waiters_are_woken_and_told_of_removal)
{
	int id = OK(semget(IPC_PRIVATE, 2, 0600));
	pthread_t thread = spawn(take_twice, id);

	await_waiter(id, 0, GETNCNT);
	OK(change(id, 0, 1, 0));
	EQ(semctl(id, 0, GETNCNT), 1);
	OK(change(id, 0, 1, 0));
	await_waiter(id, 1, GETNCNT);
	OK(semctl(id, 0, IPC_RMID));
	join(thread);
}

CASE(a_killed_process_gives_its_semaphores_back)
{
	int id = OK(semget(IPC_PRIVATE, 2, 0600));
	pid_t pid;

	OK(semctl(id, 0, SETVAL, 3));
	pid = CHILD(OK(change(id, 0, -2, SEM_UNDO)); change(id, 1, -1, 0));
	await_waiter(id, 1, GETNCNT);
	EQ(semctl(id, 0, GETVAL), 1);
	OK(kill(pid, SIGKILL));
	reap(pid);
	EQ(semctl(id, 0, GETVAL), 3);
	OK(change(id, 1, 1, 0));
	EQ(semctl(id, 1, GETVAL), 1);
	OK(semctl(id, 0, IPC_RMID));
}

/* Every result is printed, and so compared with Linux's. */
CASE(random_operations_give_what_linux_gives)
{
	int set = OK(semget(IPC_PRIVATE, 3, 0600)), queue = OK(msgget(IPC_PRIVATE, 0600));
	uint64_t seed = 15;

	for (int step = 0; step < 100; step++) {
		int flags = IPC_NOWAIT | (draw(&seed, 2) ? MSG_NOERROR : MSG_EXCEPT);
		struct message message = { draw(&seed, 5) };
		long wanted = draw(&seed, 9) - 4;
		struct sembuf operations[3];

		for (int i = 0; i < 3; i++) {
			operations[i].sem_num = draw(&seed, 3);
			operations[i].sem_op = draw(&seed, 5) - 2;
			operations[i].sem_flg = IPC_NOWAIT;
		}
		SHOW(semop(set, operations, 1 + draw(&seed, 3)));
		SHOW(semctl(set, step % 3, GETVAL));
		SHOW(msgsnd(queue, &message, draw(&seed, 3000), IPC_NOWAIT));
		SHOW(msgrcv(queue, &message, draw(&seed, 4000), wanted, flags));
		SHOW(message.type);
	}
	OK(semctl(set, 0, IPC_RMID));
	OK(msgctl(queue, IPC_RMID, NULL));
}

static void *receive_type_7(void *id)
{
	return (void *)type_received((long)id, 7, 0);
}

CASE(messages_are_chosen_by_type)
{
	int id = OK(msgget(own_key(), IPC_CREAT | IPC_EXCL | 0600));
	pthread_t thread = spawn(receive_type_7, id);
	struct message message;
	struct msqid_ds status;

	OK(send_text(id, 3, "three"));
	OK(send_text(id, 2, "two"));
	OK(send_text(id, 7, "seven"));
	EQ(join(thread), 7);
	OK(msgctl(id, IPC_STAT, &status));
	CHECK(status.msg_qnum == 2 && status.msg_cbytes == 8 && status.msg_lspid == getpid());
	status.msg_qbytes = 8;
	OK(msgctl(id, IPC_SET, &status));
	FAILS(send_text(id, 1, "x"), EAGAIN);
	EQ(type_received(id, -5, 0), 2);
	FAILS(msgrcv(id, &message, 4, 0, 0), E2BIG);
	EQ(msgrcv(id, &message, 4, 0, MSG_NOERROR), 4);
	CHECK(!memcmp(message.text, "thre", 4));
	FAILS(type_received(id, 0, IPC_NOWAIT), ENOMSG);
	OK(msgctl(id, IPC_RMID, NULL));
}

CASE(posix_queues_go_by_priority_and_can_be_polled)
{
	struct timespec soon = from_now(CLOCK_REALTIME, MS);
	struct mq_attr attributes = { O_NONBLOCK };
	mqd_t queue = new_queue(O_RDWR);
	unsigned int priority;

	FAILS(mq_open(buf, O_RDWR), ENOENT);
	EQ(events_now(queue) & (POLLIN | POLLOUT), POLLOUT);
	FAILS(mq_timedreceive(queue, buf, 8, NULL, &soon), ETIMEDOUT);
	OK(mq_send(queue, "low", 4, 1));
	EQ(events_now(queue) & (POLLIN | POLLOUT), POLLIN | POLLOUT);
	FAILS(mq_send(queue, "too long!", 9, 1), EMSGSIZE);
	OK(mq_send(queue, "high", 5, 9));
	EQ(events_now(queue) & (POLLIN | POLLOUT), POLLIN);
	OK(mq_setattr(queue, &attributes, NULL));
	FAILS(mq_send(queue, "", 0, 0), EAGAIN);
	OK(mq_getattr(queue, &attributes));
	CHECK(attributes.mq_flags == O_NONBLOCK && attributes.mq_curmsgs == 2);
	FAILS(mq_receive(queue, buf, 7, NULL), EMSGSIZE);
	EQ(mq_receive(OK(dup(queue)), buf, 8, &priority), 5);
	CHECK(priority == 9 && !strcmp(buf, "high"));
	FAILS(mq_receive(new_queue(O_WRONLY), buf, 8, NULL), EBADF);
	FAILS(mq_send(0, "", 0, 0), EBADF);
}

static void send_numbers(mqd_t queue)
{
	for (int i = 0; i < 50; i++)
		OK(mq_send(queue, (char *)&i, 4, 0));
}

CASE(posix_queues_connect_processes)
{
	mqd_t queue = new_queue(O_RDWR);
	pid_t pid = CHILD(send_numbers(queue));

	for (int i = 0; i < 50; i++) {
		EQ(mq_receive(queue, buf, 8, NULL), 4);
		CHECK(!memcmp(buf, &i, 4));
	}
	EQ(reap(pid), 0);
}

static void note_message(union sigval value)
{
	caught[0] = value.sival_int;
}

CASE(posix_queues_notify_once)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	mqd_t queue = new_queue(O_RDWR);

	handle(SIGUSR1, count_signal, SA_RESTART);
	OK(mq_notify(queue, &event));
	FAILS(mq_notify(queue, &event), EBUSY);
	OK(mq_send(queue, "", 0, 0));
	while (!caught[SIGUSR1])
		nap(1);
	OK(mq_receive(queue, buf, 8, NULL));

	OK(mq_notify(queue, &event));
	OK(close(OK(dup(queue))));
	event.sigev_notify = SIGEV_THREAD;
	event.sigev_notify_function = note_message;
	event.sigev_value.sival_int = 42;
	OK(mq_notify(queue, &event));
	OK(mq_send(queue, "", 0, 0));
	while (caught[0] != 42)
		nap(1);
	EQ(caught[SIGUSR1], 1);
}

/* Makes objects with fixed keys, and keeps them until stdin ends. Not for Linux itself. */
ROLE(holding_one_of_each)
{
	const int key = 1279872334, flags = IPC_CREAT | IPC_EXCL | 0600;

	OK(shmget(key, PAGE, flags));
	OK(semget(key, 1, flags));
	OK(msgget(key, flags));
	OK(mq_open("/limen", O_RDWR | O_CREAT | O_EXCL, 0600, NULL));
	PUT(1, "made\n");
	EQ(read(0, buf, 1), 0);
}
