#pragma once

#include <mpi.h>

#include <chrono>
#include <memory>

namespace shardwise {

class Communicator;

/// Collective. The result uses a duplicate of `comm`, so that the caller's own messages are never
/// mixed with the engine's. A wait longer than `timeout` throws CommunicationError; MPI cannot
/// recover from that, so end the job with MPI_Abort.
std::shared_ptr<Communicator> mpi_communicator(
    MPI_Comm comm, std::chrono::milliseconds timeout = std::chrono::minutes(30));

}  // namespace shardwise
