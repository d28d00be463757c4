// librdkafka's mock cluster, with one broker, as a process. It prints its address, and makes each
// topic on first use with four partitions. SIGUSR1 takes the broker down and SIGUSR2 brings it
// back.
#include <librdkafka/rdkafka.h>
#include <librdkafka/rdkafka_mock.h>
#include <signal.h>
#include <stdio.h>

int main(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigaddset(&signals, SIGUSR2);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    char why[256];
    rd_kafka_t *handle = rd_kafka_new(RD_KAFKA_PRODUCER, rd_kafka_conf_new(), why, sizeof why);
    rd_kafka_mock_cluster_t *cluster = handle ? rd_kafka_mock_cluster_new(handle, 1) : NULL;
    if (!cluster)
        return 1;
    const char *state = rd_kafka_mock_cluster_bootstraps(cluster);
    for (int received;;) {
        puts(state);
        fflush(stdout);
        sigwait(&signals, &received);
        (received == SIGUSR1 ? rd_kafka_mock_broker_set_down : rd_kafka_mock_broker_set_up)(cluster,
                                                                                            1);
        state = received == SIGUSR1 ? "down" : "up";
    }
}
