import { checkIdempotencyTests } from './suite/check-idempotency.js';
import { hiddenFaultTests } from './suite/hidden-faults.js';
import { mutationTests } from './suite/mutations.js';
import { storeContractTests } from './suite/store-contract.js';
import { unitTestingTests } from './suite/unit-testing.js';

describe('checkIdempotency()', checkIdempotencyTests);
describe('hidden faults', hiddenFaultTests);
describe('mutations', mutationTests);
describe('the store contract', storeContractTests);
describe('unit tests', unitTestingTests);
