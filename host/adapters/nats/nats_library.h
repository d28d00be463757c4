// The part of libnats that the nats adapter uses, loaded on first use.
#pragma once

#include "adapters/link.h"
#include "base/dynamic.h"

#include <nats/nats.h>
#include <yajl/yajl_tree.h>

// clang-format off
#define NATS_FUNCTIONS(X)                                                                          \
    X(jsConsumerConfig_Init) X(jsConsumerInfo_Destroy) X(jsCtx_Destroy) X(jsOptions_Init)          \
    X(jsStreamInfo_Destroy) X(jsStreamNamesList_Destroy) X(js_AddConsumer) X(js_GetConsumerInfo)   \
    X(js_GetStreamInfo) X(js_StreamNames) X(js_UpdateConsumer)                                     \
    X(natsConnection_Close) X(natsConnection_Connect) X(natsConnection_Destroy)                    \
    X(natsConnection_FlushTimeout) X(natsConnection_GetLastError) X(natsConnection_JetStream)      \
    X(natsConnection_Publish) X(natsConnection_PublishMsg) X(natsConnection_PublishRequestString)  \
    X(natsConnection_RequestString)                                                                \
    X(natsConnection_Subscribe) X(natsInbox_Create) X(natsInbox_Destroy)                           \
    X(natsMsgHeader_Add) X(natsMsgHeader_Get)                                                      \
    X(natsMsg_Create) X(natsMsg_Destroy) X(natsMsg_GetData) X(natsMsg_GetDataLength)               \
    X(natsMsg_GetReply) X(natsMsg_GetSubject)                                                      \
    X(natsOptions_Create) X(natsOptions_Destroy) X(natsOptions_LoadCATrustedCertificates)          \
    X(natsOptions_LoadCertificatesChain) X(natsOptions_SetAllowReconnect) X(natsOptions_SetName)   \
    X(natsOptions_SetPingInterval) X(natsOptions_SetSecure) X(natsOptions_SetSendAsap)             \
    X(natsOptions_SetServers) X(natsOptions_SetToken) X(natsOptions_SetUserCredentialsCallbacks)   \
    X(natsOptions_SetUserInfo) X(natsOptions_SetWriteDeadline) X(natsStatus_GetText)               \
    X(natsSubscription_Destroy) X(natsSubscription_Drain) X(natsSubscription_SetOnCompleteCB)      \
    X(natsSubscription_SetPendingLimits) X(natsSubscription_WaitForDrainCompletion)                \
    X(nats_GetLastError) X(nats_ReleaseThreadMemory) X(nats_Sign)
// clang-format on

typedef struct {
    NATS_FUNCTIONS(DYNAMIC_POINTER)
} nats_functions;

extern nats_functions libnats;

// How long the server may take to answer.
#define NATS_PATIENCE_MS 2000

// The member at a path in one of the server's JSON answers, if it has that type. `tree` may be
// NULL.
#define NATS_MEMBER(tree, type, ...) yajl_tree_get(tree, (const char *[]){__VA_ARGS__, NULL}, type)

bool nats_library_load(fault *f);
// Whether a call succeeded. If not, the fault says `what`, and why not.
bool nats_library_check(natsStatus status, const char *what, fault *f);
// Connects as the link's settings say. The connection does not reconnect by itself.
natsConnection *nats_library_connect(const adapter_link *l, bool unbuffered, fault *f);
