import { connectionTests } from './suite/connections.js';
import { preparedTests } from './suite/prepared.js';
import { processTests } from './suite/processes.js';
import { storeContractTests } from './suite/store-contract.js';
import { storedDataTests } from './suite/stored-data.js';

describe('the store contract', storeContractTests);
describe('connections', connectionTests);
describe('prepared statements', preparedTests);
describe('processes', processTests);
describe('stored data', storedDataTests);
