// What the load generator can do. Each mode exits with a message at the first wrong reply.
#pragma once

// Clients of Moonbean.
void stomp_produce(void);
void stomp_latency(void);
void stomp_probe(void);
void stomp_consume(void);
void stomp_idle(void);
void http_produce(void);
void nng_produce(void);
void outbox_produce(void);
void lines_write(void);

// The alternatives, each a producer and a consumer that fills the orders table.
void redis_group(void);
void redis_offset(void);
void jetstream(void);
void bare_sqlite(void);
void postgres_consume(void);

void delay_proxy(void);
