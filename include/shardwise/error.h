#pragma once

#include <stdexcept>

namespace shardwise {

/// Everything that shardwise throws derives from this.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The request cannot be honoured. Weights and optimizer state are as they were.
class InvalidInput : public Error {
 public:
  using Error::Error;
};

/// A rank died or did not arrive in time. The engine refuses all further work.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// Gradients stayed non-finite for too many steps in a row.
class NonFiniteError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardwise
