import { Controller, Param, ParseUUIDPipe, Post, UseGuards } from '@nestjs/common';
import { ApiBearerAuth, ApiOperation, ApiResponse } from '@nestjs/swagger';
import { Idempotent } from 'nestjs-idempotency-keys';
import { ApiKeyGuard, MerchantId } from '../merchants/api-key.guard.js';
import { StrictBody } from '../strict-body.js';
import { CreateRefund } from './create-refund.dto.js';
import { RefundFlow } from './refund-flow.js';
import { Refund } from './refund.entity.js';

@Controller('payments/:id/refunds')
@UseGuards(ApiKeyGuard)
@ApiBearerAuth()
export class RefundsController {
  constructor(private readonly flow: RefundFlow) {}

  @Post()
  @Idempotent()
  @ApiOperation({ summary: 'Refund all or part of a payment' })
  @ApiResponse({ status: 201, type: Refund, description: 'The amount was refunded' })
  @ApiResponse({ status: 402, type: Refund, description: 'The refund was declined or canceled' })
  create(
    @MerchantId() merchantId: string,
    @Param('id', ParseUUIDPipe) id: string,
    @StrictBody() { amount }: CreateRefund,
  ): Promise<Refund> {
    return this.flow.refund({ id, merchantId }, amount);
  }
}
