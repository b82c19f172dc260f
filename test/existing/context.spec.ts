import { handOverTests } from './suite/hand-overs.js';
import { interceptorTests } from './suite/interceptors.js';
import { ownTransactionTests } from './suite/own-transactions.js';

describe('hand-overs', handOverTests);
describe('interceptors', interceptorTests);
describe("an app's own transactions", ownTransactionTests);
