// The part of libpq that we use, loaded on first use. All of it is in version 15.
#pragma once

#include "base/dynamic.h"

#include <libpq-fe.h>

// clang-format off
#define LIBPQ_FUNCTIONS(X)                                                                         \
    X(PQbackendPID) X(PQcancel) X(PQclear) X(PQcmdStatus) X(PQcmdTuples) X(PQconnectdbParams)      \
    X(PQconninfoFree) X(PQconninfoParse) X(PQconsumeInput) X(PQenterPipelineMode)                  \
    X(PQerrorMessage) X(PQexitPipelineMode) X(PQfinish) X(PQflush) X(PQfname) X(PQfreeCancel)      \
    X(PQfreemem) X(PQftype) X(PQgetCancel) X(PQgetResult) X(PQgetisnull) X(PQgetlength)            \
    X(PQgetvalue) X(PQisBusy) X(PQnfields) X(PQnparams) X(PQntuples) X(PQparamtype)                \
    X(PQpipelineSync) X(PQresultErrorField) X(PQresultErrorMessage) X(PQresultStatus)              \
    X(PQsendDescribePrepared) X(PQsendPrepare) X(PQsendQuery) X(PQsendQueryParams)                 \
    X(PQsendQueryPrepared) X(PQsetNoticeReceiver) X(PQsetSingleRowMode) X(PQsetnonblocking)        \
    X(PQsocket) X(PQstatus) X(PQtransactionStatus)
// clang-format on

typedef struct {
    LIBPQ_FUNCTIONS(DYNAMIC_POINTER)
} libpq_functions;

extern libpq_functions libpq;

bool libpq_load(fault *f);
