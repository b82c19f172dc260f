import { falseSuccessTests } from './suite/false-success.js';
import { innerTransactionTests } from './suite/inner-transactions.js';
import { isolationTests } from './suite/isolation.js';
import { serviceTests } from './suite/service.js';
import { supportStaffTests } from './suite/support-staff.js';
import { transactionTests } from './suite/transaction.js';

describe("the request's transaction", transactionTests);
describe('inner transactions', innerTransactionTests);
describe('isolation levels', isolationTests);
describe('IdempotencyService', serviceTests);
describe('find(), forget() and prune()', supportStaffTests);
describe('false successes', falseSuccessTests);
